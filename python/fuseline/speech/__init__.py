"""From a sound file to its text."""
