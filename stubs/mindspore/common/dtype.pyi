from typing import Any, type_check_only

@type_check_only
class _Native(type): ...

class Type(metaclass=_Native):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None: ...
