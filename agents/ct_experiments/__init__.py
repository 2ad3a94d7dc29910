"""The importable code behind the commands in scripts/."""
