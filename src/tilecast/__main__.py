import gc
import sys

from tilecast.errors import DeviceError


def main() -> None:
    try:
        from tilecast import cli
    except DeviceError as error:  # This host is not supported.
        sys.exit(f"error: {error}")
    try:
        cli.main()
    finally:
        gc.freeze()  # Python would search all that is left for cycles as it exits, for a tenth of a compile's time.


if __name__ == "__main__":
    main()
