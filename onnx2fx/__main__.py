import sys

from onnx2fx.cli import main

if __name__ == "__main__":
    sys.exit(main())
