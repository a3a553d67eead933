from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", 8080, timeout=10)
connection.request("GET", "/status")
assert connection.getresponse().read().strip() == b"ready"
