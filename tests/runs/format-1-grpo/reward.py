def capitals(completion):
    return sum(map(str.isupper, completion)) / 6
