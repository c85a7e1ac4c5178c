"""Episodes: the model takes turns with tools and an environment. With neither, an episode is one turn."""
