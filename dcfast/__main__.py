"""`python -m dcfast`, which launchers can start too: `deepspeed --module dcfast train ...`."""

from dcfast.cli import main

if __name__ == "__main__":
    main()
