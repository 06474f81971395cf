"""Each similarity and loss, defined once for every interface."""
