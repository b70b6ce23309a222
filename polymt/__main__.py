from polymt.cli import main

main()
