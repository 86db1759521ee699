"""From an ExportedProgram to the mid IR."""
