"""Setting a rig up: from targets and other programs' projects to cameras and a first experiment file."""
