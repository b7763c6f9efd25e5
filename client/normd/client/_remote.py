class Remote:
    pass
