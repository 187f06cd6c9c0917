from sarcfar.cli import main

main()
