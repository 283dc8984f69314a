"""Python runs this at its start wherever the folder is on PYTHONPATH: in the hundreds of processes of the servers."""

import gc
import sys

# Only the tests' own extra installs these, so a server must do without. Serve and transformers import any they find.
sys.modules.update(dict.fromkeys(["accelerate", "pandas", "peft", "pyarrow", "scipy", "sklearn"]))
gc.set_threshold(50_000)  # at the default, collections take a tenth of the time of imports
