from wardround_cli.main import main

main()
