import pytest

import opdock as od


def finding_of(action):
    with pytest.raises(od.CheckError) as raised:
        action()
    assert raised.value.__cause__ is None
    assert not hasattr(raised.value, "__notes__")
    return str(raised.value)
