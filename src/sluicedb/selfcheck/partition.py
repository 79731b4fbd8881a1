def first_use(*a):
    return ""
