"""What the commands do beside compiling and tuning."""
