from fastowl.cli import main

raise SystemExit(main())
