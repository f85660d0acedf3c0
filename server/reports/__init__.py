"""What commands show: terminal tables, progress bars and HTML pages."""
