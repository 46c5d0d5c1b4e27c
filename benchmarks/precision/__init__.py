"""What an error budget gains, and how well it holds."""
