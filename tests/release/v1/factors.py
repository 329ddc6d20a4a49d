FACTORS = {"double": 2.0, "triple": 3.0}
