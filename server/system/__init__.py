"""What a server's processes need of the operating system."""
