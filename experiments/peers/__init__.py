"""What Tilewright is timed against."""
