"""`python -m fastai_ckpt` is the `fastai-ckpt` command."""

import sys

from .cli.main import main

sys.exit(main())
