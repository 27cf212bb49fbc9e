"""Hardware attestation: produce signed evidence of what is running, and verify it offline."""
