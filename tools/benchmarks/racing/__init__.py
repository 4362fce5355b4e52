"""What tools/race runs."""
