"""The HTML report: its figures, its page and the script that draws its charts."""
