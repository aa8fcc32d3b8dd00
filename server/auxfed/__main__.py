from auxfed.cli import main

main()
