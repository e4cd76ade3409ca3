"""Running generated code in this process."""
