members:
- name: test-alpha
  certificate: keys/test-alpha.pem
  address: 127.0.0.1:29400
- name: test-beta
  certificate: keys/test-beta.pem
