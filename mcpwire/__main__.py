from mcpwire._cli.main import main

main()
