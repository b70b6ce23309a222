"""Running a config's stages in order, in a run folder."""
