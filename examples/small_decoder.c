/* The firmware's side of small_decoder.py: greedy generation from a prompt. */
#include <string.h>

#include "model_data.h"

static TOSAC_ALIGNED uint8_t arena[MODEL_ARENA_BYTES]; /* where the NPU can reach it */

static int32_t likeliest(const tosac_port *logits)
{
    const int8_t *scores = (const int8_t *)(arena + logits->offset);
    int32_t best = 0;
    for (int32_t token = 1; token < (int32_t)logits->count; token++) {
        best = scores[token] > scores[best] ? token : best;
    }
    return best;
}

/* Writes `count` tokens. Returns 0, or the driver's error. */
int generate(struct ethosu_driver *driver, const int32_t *prompt, int32_t *tokens, int count)
{
    model_reset();
    memcpy(arena + model_prefill_inputs[0].offset, prompt, model_prefill_inputs[0].bytes);
    int status = model_prefill_invoke(driver, arena);
    tokens[0] = likeliest(&model_prefill_outputs[0]);
    for (int i = 1; i < count && status == 0; i++) {
        memcpy(arena + model_decode_inputs[0].offset, &tokens[i - 1], sizeof *tokens);
        status = model_decode_invoke(driver, arena);
        tokens[i] = likeliest(&model_decode_outputs[0]);
    }
    return status;
}
