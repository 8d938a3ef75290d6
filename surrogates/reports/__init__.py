"""Text, figures and HTML pages of a study's results. The result classes in `study` inherit these mixins."""
