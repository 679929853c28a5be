"""What serving a Hugging Face model costs: its phases, on each chip, batch size and format."""
