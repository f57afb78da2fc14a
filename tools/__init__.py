"""The programs behind the make targets. They are not part of the installed library."""
