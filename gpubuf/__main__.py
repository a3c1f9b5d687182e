from gpubuf.cli import main

raise SystemExit(main())
