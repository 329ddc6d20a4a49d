"""Makes templates of recorded launches."""
