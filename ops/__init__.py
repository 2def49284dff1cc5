"""The operations, one file each: the five headline ones, and then a folder for each subject."""
