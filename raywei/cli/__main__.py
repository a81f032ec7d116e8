from raywei.cli.main import main

main()
