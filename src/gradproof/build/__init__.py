"""derivations/ to reference/ and reports/."""
