/* The sections that the linker script of the board's own kit has. Define TOSAC_NO_KIT_SECTIONS if yours lacks them.
 * Zephyr's scripts do, so its module has memory regions in their place. */
#ifndef TOSAC_KIT_H
#define TOSAC_KIT_H

#if defined(TOSAC_NO_KIT_SECTIONS) || defined(__ZEPHYR__)
#define TOSAC_HAS_KIT_SECTIONS 0
#elif defined(__ELF__) || defined(__ICCARM__)
#define TOSAC_HAS_KIT_SECTIONS 1
#else
#define TOSAC_HAS_KIT_SECTIONS 0 /* a test build for macOS or Windows */
#endif

#if TOSAC_HAS_KIT_SECTIONS
#define TOSAC_KIT_SECTION(name) __attribute__((section(name)))
#else
#define TOSAC_KIT_SECTION(name)
#endif

/* A linker may put a section that its script does not name in a RAM that nothing fills. These checks then fail the
 * link, with an error that shows the label. Arm's and IAR's linkers go by attributes, and need none. */
#if TOSAC_HAS_KIT_SECTIONS && defined(__GNUC__) && !defined(__ARMCC_VERSION) && defined(__ARM_ARCH_PROFILE) && \
    __ARM_ARCH_PROFILE == 'M'
#define TOSAC_CHECKS_SECTIONS 1
#else
#define TOSAC_CHECKS_SECTIONS 0
#endif
#define TOSAC_KIT_LABEL(name) "the_linker_script_lacks." name ".so_define.TOSAC_NO_KIT_SECTIONS"

/* Only for such a section does the linker define __start_NAME, which overflows this byte. The byte lies in the model's
 * section, so it is kept whenever the model is. */
#if TOSAC_CHECKS_SECTIONS
#define TOSAC_REQUIRE_SECTION(name, models_section)                  \
    __asm__(".ifndef " TOSAC_KIT_LABEL(name) "\n"                    \
            ".pushsection " models_section ",\"a\"\n"                \
            ".weak __start_" name "\n"                               \
            TOSAC_KIT_LABEL(name) ": .byte __start_" name " + 127\n" \
            ".popsection\n"                                          \
            ".endif");
#else
#define TOSAC_REQUIRE_SECTION(name, models_section)
#endif

/* A name with a dot gets no __start_NAME. Of two more sections of that name, one is not allocated. A script puts them
 * side by side, and otherwise GNU ld leaves that one at address 0, out of a short branch's reach. `unique` needs an
 * assembler as recent as GCC 10. */
#if TOSAC_CHECKS_SECTIONS && !defined(__clang__) && __GNUC__ >= 10
#define TOSAC_REQUIRE_DOTTED_SECTION(name)                                                       \
    __asm__(".ifndef " TOSAC_KIT_LABEL(name) "\n"                                                \
            ".pushsection " name ",\"\",%progbits,unique,1\n"                                    \
            ".balign 2\n" TOSAC_KIT_LABEL(name) ": .short 0\n"                                   \
            ".popsection\n"                                                                      \
            ".pushsection " name ",\"a\",%progbits,unique,2\n"                                   \
            ".balign 2\n1: .reloc ., R_ARM_THM_JUMP8, " TOSAC_KIT_LABEL(name) "\n.short 0\n"     \
            ".popsection\n"                                                                      \
            ".pushsection " name ",\"a\"\n"                                                      \
            ".reloc ., R_ARM_NONE, 1b\n.byte 0\n" /* So they are kept whenever the model is. */  \
            ".popsection\n"                                                                      \
            ".endif");
#else
#define TOSAC_REQUIRE_DOTTED_SECTION(name)
#endif

#endif
