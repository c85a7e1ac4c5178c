"""Commands and what they show. They only parse arguments and print."""
