"""Host functions that nobody wrote for tuning: finding their tiles, and running them with other values."""
