"""The methods of `Collection`, in one class for each job. All of them build on `base`."""
