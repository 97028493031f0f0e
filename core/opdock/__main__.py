from opdock.cli import main

main()
