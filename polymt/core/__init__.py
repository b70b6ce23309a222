"""What every package needs: the config, errors, files, seeds, the registries and the migrations."""
