"""From a module or a model file to one checked, flat ExportedProgram."""
