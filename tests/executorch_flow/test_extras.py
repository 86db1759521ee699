import subprocess
import sys

WITHOUT_EXTRAS = """
import sys
sys.modules.update(executorch=None, torchao=None)
import torch, tosac

x = torch.randn(1, 4)
print(tosac.compile(torch.nn.Linear(4, 2).eval(), (x,), target="tosa-1.0+int", calibration=[x])(x).shape)
for name in ("executorch", "pt2e"):
    try:
        getattr(tosac, name)
    except ImportError as error:
        print(error)
"""


def test_the_core_works_without_the_extras_and_names_them():
    child = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True, check=True)
    assert child.stdout.splitlines() == [
        "torch.Size([1, 2])",
        'tosac.executorch needs ExecuTorch: pip install "tosac[executorch]"',
        'tosac.pt2e needs torchao: pip install "tosac[pt2e]"',
    ]
