"""What lowering tells the user: facts for the report, missing kernels, slow fallbacks and failures."""
