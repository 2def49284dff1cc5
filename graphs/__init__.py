"""From a description of a graph to a plan that runs. The files are the ways in, and the folders are the stages."""
