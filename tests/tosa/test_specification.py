from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tosac_schemas.errors import TosacError
from tosac_schemas.specification import TosaSpecification

parse = TosaSpecification.create_from_string


@pytest.mark.parametrize("text", ["TOSA-1.0+INT", "TOSA-1.0+FP+bf16+fft", "TOSA-1.0+INT+FP+int16+int4+none"])
def test_names_round_trip_in_any_case(text):
    assert str(parse(text)) == text
    assert len({parse(text), parse(text.lower()), parse(text.upper())}) == 1


def test_queries():
    spec = parse("tosa-1.0+int16+8K+int")
    assert (spec.support_integer(), spec.support_float()) == (True, False)
    assert (spec.support_extension("INT16"), spec.support_extension("int4")) == (True, False)
    assert spec.level.max_rank == 6
    assert list(map(str, TosaSpecification.all_versions_and_profiles())) == ["TOSA-1.0+INT", "TOSA-1.0+FP"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ethos-u55", "write it like"),
        ("TOSA-0.80+BI", "unknown TOSA version '0.80'"),
        ("TOSA-1.0", "needs the profile INT, FP or both"),
        ("TOSA-1.0+INT+fp8", "unknown part 'fp8'.*int16"),
        ("TOSA-1.0+INT+bf16", "bf16 needs the profile FP"),
        ("TOSA-1.0+INT+8k+none", "more than one level"),
    ],
)
def test_bad_names_are_explained(text, message):
    with pytest.raises(TosacError, match=message):
        parse(text)


def test_current_specification_nests():
    integer, floating = TosaSpecification.all_versions_and_profiles()
    with integer:
        with floating, integer, floating:
            assert TosaSpecification.current() is floating
        assert TosaSpecification.current() is integer
    with pytest.raises(TosacError, match="no TOSA specification is current"):
        TosaSpecification.current()


def test_each_thread_has_its_own_specification():
    specs, both_inside = TosaSpecification.all_versions_and_profiles(), Barrier(2, timeout=30)

    def observe(spec):
        with spec:
            both_inside.wait()
            seen = TosaSpecification.current()
            both_inside.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(observe, specs)) == specs
