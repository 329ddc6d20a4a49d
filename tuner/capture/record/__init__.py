"""Records a program's launches."""
