"""What every index shares: arrays, checks, errors, results, filters, versions, files and the error bounds."""
