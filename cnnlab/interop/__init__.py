"""Other frameworks' formats. Only this package knows any layout but N×H×W×C."""
